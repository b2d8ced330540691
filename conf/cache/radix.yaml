# Requests that start alike share KV pages.
reuse_prefixes: true
