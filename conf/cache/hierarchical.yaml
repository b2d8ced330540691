# A pinned host tier keeps the pages that the device pool has no room for.
reuse_prefixes: true
host_gb: 8
