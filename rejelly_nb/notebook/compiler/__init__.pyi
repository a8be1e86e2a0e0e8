from .define import checked_model as checked_model
from .define import define_agent as define_agent
from .define import define_prompt as define_prompt
from .define import prompt_variables as prompt_variables
