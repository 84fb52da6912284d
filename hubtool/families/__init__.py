"""The kinds of checkpoint that hubtool converts: each recognises its files, makes a plan and proves the result."""
