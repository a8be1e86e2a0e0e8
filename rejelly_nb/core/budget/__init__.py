"""Money: what was used, the accounts that it is booked on, and their caps."""
