"""One cut, for the worker that starts this process and sends it the job."""

import os
import pickle
import sys

from stream_app.errors import ArmstreamError
from stream_app.upkeep.cutting import cut

NICENESS = 5

if __name__ == "__main__":
    os.nice(NICENESS)
    open_deployment, position = pickle.load(sys.stdin.buffer)
    try:
        with open_deployment() as deployment:
            cut(deployment, position)
    except ArmstreamError as error:
        sys.exit(str(error))
