"""OpenAI's two APIs, as OpenAI and the servers that copy it speak them."""
