"""Each system, deployed as its processes."""
