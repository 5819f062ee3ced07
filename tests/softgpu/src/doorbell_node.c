/* A zero device that lies at /dev/kfd, under the FUSE file, for the shim to map. No path leads to
 * it, so the shim gets it over a socket, whichever user it runs as. */
#include "softgpu.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/un.h>
#include <unistd.h>

static int node;
int doorbell_listener;

void doorbell_node_create(void)
{
	struct sockaddr_un address = { AF_UNIX, DOORBELL_SOCKET };

	doorbell_listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	if (mknod("/dev/kfd", S_IFCHR | 0666, makedev(1, 5)) ||
	    (node = open("/dev/kfd", O_RDWR | O_CLOEXEC)) < 0 ||
	    bind(doorbell_listener, (void *)&address, sizeof(address)) ||
	    listen(doorbell_listener, SOMAXCONN))
		die("cannot make the doorbell node: %m");
}

void doorbell_node_serve(void)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(node))] = "";
	struct msghdr message = {
		.msg_iov = &(struct iovec){ "", 1 }, .msg_iovlen = 1,
		.msg_control = control, .msg_controllen = sizeof(control),
	};
	struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
	int client = accept4(doorbell_listener, NULL, NULL, SOCK_CLOEXEC);

	*rights = (struct cmsghdr){
		.cmsg_len = CMSG_LEN(sizeof(node)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS,
	};
	memcpy(CMSG_DATA(rights), &node, sizeof(node));
	sendmsg(client, &message, MSG_NOSIGNAL);
	close(client);
}
