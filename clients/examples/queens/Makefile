# Needs msgpack's C++ headers and libcurl. On Debian: libmsgpack-cxx-dev libcurl4-openssl-dev.
BUILD ?= ../../../build

.PHONY: run
run: $(BUILD)/queens
	@$< $(OPTIONS)

$(BUILD)/queens: queens.cpp
	@mkdir -p $(BUILD)
	$(CXX) -std=c++17 -Wall -Wextra -DMSGPACK_NO_BOOST $(CXXFLAGS) $< -o $@ $(LDFLAGS) -lcurl
