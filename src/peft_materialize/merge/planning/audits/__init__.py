"""Plain functions from facts to findings, one file for each subject. None of them prints or raises."""
