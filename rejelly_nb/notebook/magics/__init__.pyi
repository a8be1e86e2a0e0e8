from .replay import current_version as current_version
from .replay import replay_run as replay_run
from .reports import describe_model as describe_model
from .reports import describe_values as describe_values
from .reports import kernel_budget as kernel_budget
from .reports import list_agents as list_agents
