// A C++ exception, for a workload in C.
#include <exception>

extern "C" void throw_exception()
{
	throw std::exception();
}

// Returns whether `body` threw.
extern "C" bool catch_exception(void (*body)())
{
	try {
		body();
	} catch (const std::exception &) {
		return true;
	}
	return false;
}
