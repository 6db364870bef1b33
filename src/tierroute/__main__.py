from tierroute.cli import main

main(prog_name="tierroute")
