"""Files that run inside a build's interpreter. They import nothing else of ours."""
