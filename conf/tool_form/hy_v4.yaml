# Hy4. Every tag has a suffix.
style: tags
begin: "<tool_calls:opensource>"
call: "<tool_call:opensource>{name}{arguments}</tool_call:opensource>"
argument: "<arg_key:opensource>{key}</arg_key:opensource><arg_value:opensource>{value}</arg_value:opensource>"
end: "</tool_calls:opensource>"
openers: ["<tool_calls:opensource>", "<tool_call:opensource>"]
fillers: ["</tool_calls:opensource>"]
