"""Imported once by the fork server, so that no worker has to build the SDK's types for sessions."""

import asyncio

from hosted import BYPASS, Report, answer, bash, desk, hosted

router, _ = desk(hosted(builtins=["bash"], output=Report), bash("ls"), answer(1), permissions=BYPASS)
asyncio.run(router.arun("Hello."))
