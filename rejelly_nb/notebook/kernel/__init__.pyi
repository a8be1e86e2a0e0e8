from .approval import ask_at_keyboard as ask_at_keyboard
from .cell_view import CellView as CellView
