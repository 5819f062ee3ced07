/* Text for the logs of the device and of the workloads. */
#ifndef SOFTGPU_JSON_H
#define SOFTGPU_JSON_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Returns a copy of `text` that can stand between JSON's quotes. The caller frees it. */
static inline char *json_escape(const char *text)
{
	char *copy = malloc(6 * strlen(text) + 1), *end = copy;

	for (const unsigned char *c = (const unsigned char *)text; *c; c++) {
		if (*c < ' ' || *c == '"' || *c == '\\')
			end += sprintf(end, "\\u%04x", *c);
		else
			*end++ = *c;
	}
	*end = 0;
	return copy;
}

#endif
