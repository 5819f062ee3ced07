/* A workload's own account of what it did. */
#include "common.h"

#include <fcntl.h>
#include <stdarg.h>
#include <time.h>

static int log_fd = STDOUT_FILENO;
static struct call_site *sites;

void fail(const char *fmt, ...)
{
	va_list ap;

	va_start(ap, fmt);
	vfprintf(stderr, fmt, ap);
	va_end(ap);
	fputc('\n', stderr);
	_exit(1);
}

uint64_t now_ns(void)
{
	struct timespec t;

	clock_gettime(CLOCK_BOOTTIME, &t);
	return t.tv_sec * 1000000000ull + t.tv_nsec;
}

void log_open(void)
{
	if (opt.log && (log_fd = open(opt.log, O_WRONLY | O_CREAT | O_TRUNC | O_APPEND, 0666)) < 0)
		fail("%s: %m", opt.log);
}

/* Logs one JSON object; `fmt` gives its fields. It takes one write, so that it survives a kill,
 * and processes can share a log. */
void record(const char *fmt, ...)
{
	char line[32768];
	size_t room = sizeof(line) - 64;
	uint64_t now = now_ns();
	va_list ap;

	va_start(ap, fmt);

	size_t n = 1 + vsnprintf(line + 1, room, fmt, ap);

	va_end(ap);
	line[0] = '{';
	if (n > room)
		fail("a record is too long");
	n += sprintf(line + n, ",\"pid\":%d,\"ns\":%" PRIu64 "}\n", getpid(), now);
	if (write(log_fd, line, n) != (ssize_t)n)
		fail("cannot write the log: %m");
}

struct open_call call_begin(struct call_site *site)
{
	if (!__atomic_fetch_add(&site->count, 1, __ATOMIC_RELAXED) &&
	    !__atomic_exchange_n(&site->listed, true, __ATOMIC_RELAXED))
		site->next = __atomic_exchange_n(&sites, site, __ATOMIC_RELAXED);
	if (!opt.log_calls)
		return (struct open_call){ 0 };
	return (struct open_call){ .name = site->name, .tid = gettid(), .start_ns = now_ns() };
}

void call_end(const struct open_call *call)
{
	char result[16] = "null";

	/* A child that was forked inside the call returns from it, but never made it. */
	if (!call->name || call->tid != gettid())
		return;
	if (call->has_status)
		sprintf(result, "%d", call->status);
	record("\"ev\":\"call\",\"tid\":%d,\"name\":\"%s\",\"result\":%s,\"start_ns\":%" PRIu64,
	       call->tid, call->name, result, call->start_ns);
}

/* Logs the API calls made since the last time, and resets the counts. No other thread may call. */
void record_calls(const char *phase)
{
	char text[8192] = "";
	size_t n = 0;

	for (struct call_site *s = sites; s; s = s->next) {
		uint64_t total = 0;

		for (struct call_site *t = s; t; t = t->next) {
			if (!strcmp(s->name, t->name)) {
				total += t->count;
				t->count = 0;
			}
		}
		if (total && n < sizeof(text))
			n += snprintf(text + n, sizeof(text) - n, "%s\"%s\":%" PRIu64, n ? "," : "",
				      s->name, total);
	}
	record("\"ev\":\"calls\",\"phase\":\"%s\",\"counts\":{%s}", phase, text);
}
