"""Plans the calls that the chosen methods need, and makes them."""
