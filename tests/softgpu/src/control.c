/* The control file, through which a test talks to the device. */
#include "softgpu.h"

struct held held;

/* Carries out one command. The truth log is complete up to this moment when it returns. */
int control(const char *text, size_t size)
{
	char *command = strndup(text, size && text[size - 1] == '\n' ? size - 1 : size);
	int gpu, pid, line = 0, result = 0;

	if (!strcmp(command, "answer"))
		fuse_answer();
	else if (!strcmp(command, "release"))
		held.name[0] = 0, held.releases++;
	else if (sscanf(command, "smi %d %d %n", &gpu, &pid, &line) == 2 && line)
		result = smi_inject(gpu, pid, command + line);
	else if (strcmp(command, "flush") && sscanf(command, "hold %63s", held.name) != 1)
		result = -EINVAL;
	free(command);
	truth_flush();
	return result;
}
