.PHONY: library

library:
	cargo build --release
	install target/release/libcaulk.so python/caulk/libcaulk.so
