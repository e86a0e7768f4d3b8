warploom_test(transfer SOURCES transfer_test.cpp USES transfer)
