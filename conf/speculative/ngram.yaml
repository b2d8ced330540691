# Drafts repeat what followed the same tokens earlier in the request.
_target_: null
