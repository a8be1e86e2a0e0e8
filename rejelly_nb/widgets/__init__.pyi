from .base import HtmlWidget as HtmlWidget
from .budget import BudgetWidget as BudgetWidget
from .trace import TraceWidget as TraceWidget
