"""Who was perturbed: the cells of all lanes with their labels, from any lab's columns, files and spellings."""
