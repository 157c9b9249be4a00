"""From a finished estimate to its reply: status, error bars and the other figures."""
