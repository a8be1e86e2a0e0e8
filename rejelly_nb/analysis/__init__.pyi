from .repricing import reprice as reprice
from .usage import usage_frame as usage_frame
