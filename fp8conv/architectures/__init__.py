"""All that fp8conv knows of models' names: roles, experts, fused layers and renames."""
