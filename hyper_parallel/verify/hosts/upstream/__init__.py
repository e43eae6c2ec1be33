"""A checkout of upstream ``hyper_parallel``, as a host. Only ``tree`` may be imported outside its own process."""
