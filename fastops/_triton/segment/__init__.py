"""The segment driver, which reduces by index: the sort into CSR form, its kernels and plans."""
