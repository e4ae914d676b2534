"""Works out the figures: requests, their bills, and the causes of their latency."""
