"""What a model is sent and what it sends back, whoever provides it."""
