# Hy4, whose template adds the suffix to its tags as it renders.
begin: "<think:opensource>"
end: "</think:opensource>"
signs: ["<think{}>", ":opensource"]
switch: {variable: reasoning_effort, enabled: high, disabled: no_think}
