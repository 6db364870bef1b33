"""The warranty desk as a web service. Workers share nothing but the store, so any of them can take any request.

pip install fastapi uvicorn
uvicorn --factory tierroute.examples.service:from_environment
"""

from .app import create_app, from_environment
from .callers import Caller, authenticate

__all__ = ["Caller", "authenticate", "create_app", "from_environment"]
