from .images import thumbnail as thumbnail
from .page import bundle as bundle
from .page import save_run as save_run
