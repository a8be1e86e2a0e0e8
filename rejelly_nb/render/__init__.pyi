from .bundles import bundle as bundle
from .files import save as save
from .images import thumbnail as thumbnail
from .markdown import markdown_pieces as markdown_pieces
