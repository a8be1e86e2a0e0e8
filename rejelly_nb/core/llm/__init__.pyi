from . import behaviour as behaviour
from . import data as data
from . import files as files
from . import images as images
from . import pdfs as pdfs
