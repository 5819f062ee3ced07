/* The control file, through which a test talks to the device. */
#include "softgpu.h"

/* Carries out one command. The truth log is complete up to this moment when it returns. */
int control(const char *text, size_t size)
{
	char *command = strndup(text, size && text[size - 1] == '\n' ? size - 1 : size);
	int gpu, pid, line = 0, result = -EINVAL;

	if (!strcmp(command, "answer"))
		fuse_answer();
	if (!strcmp(command, "flush") || !strcmp(command, "answer"))
		result = 0;
	else if (sscanf(command, "smi %d %d %n", &gpu, &pid, &line) == 2 && line)
		result = smi_inject(gpu, pid, command + line);
	free(command);
	truth_flush();
	return result;
}
