"""Which designs to try, and which to ship. It does no I/O, and runs designs only through an `Evaluator`."""
