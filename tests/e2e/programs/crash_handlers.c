// The ways in which libraries pass a crash on from their signal handlers.

#include <signal.h>
#include <unistd.h>

// Stands for printing a stack with symbols.
#define PRINTING_US 20000

// As glog does. The signal is blocked here, so another thread takes it.
void by_kill(int number) {
    usleep(PRINTING_US);
    signal(number, SIG_DFL);
    kill(getpid(), number);
    pause();
}

// The signal is delivered once this has returned.
void by_return(int number) {
    usleep(PRINTING_US);
    signal(number, SIG_DFL);
    raise(number);
}
