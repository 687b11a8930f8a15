"""One description for each family of models. docs/families.md says how to write one."""
