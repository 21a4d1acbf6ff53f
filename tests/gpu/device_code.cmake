# The tests of the device code itself, and of how it is emulated.

emulated_program(test_kernel_races test_kernel_races.c LIBRARIES test_support)
register(emulated.kernel_races "emulated;quick" emulated_test_kernel_races)
register(emulated.few_kernels emulated emulated_kernel_check 20)
