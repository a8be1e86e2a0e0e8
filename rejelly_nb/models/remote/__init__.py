"""What the adapters of servers share: arguments, prices, sending, and following a stream."""
