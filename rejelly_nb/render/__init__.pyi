from .images import thumbnail as thumbnail
from .markdown import markdown_pieces as markdown_pieces
from .page import bundle as bundle
from .page import save as save
