import os
import pickle
import sys

for function in (os._exit, os.execv, sys.exit):
    assert pickle.loads(pickle.dumps(function)) is type("Holder", (), {"function": function})().function
assert "unittest" not in sys.modules
