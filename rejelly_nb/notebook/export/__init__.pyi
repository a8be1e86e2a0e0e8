from .module import export_agent as export_agent
