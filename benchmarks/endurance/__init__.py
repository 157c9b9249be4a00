"""Long runs against real processes: random kills, a hundred thousand requests, and overload."""
