from .base import HtmlWidget as HtmlWidget
from .budget import BudgetWidget as BudgetWidget
from .rows import RowsWidget as RowsWidget
from .trace import TraceWidget as TraceWidget
