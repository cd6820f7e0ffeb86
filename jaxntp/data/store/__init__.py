"""A store is a tokenized corpus on disk: a folder from `jaxntp prepare`, or an entry in this machine's cache."""
