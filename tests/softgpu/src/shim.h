/* What the device and the shim agree on. */
#ifndef SOFTGPU_SHIM_H
#define SOFTGPU_SHIM_H

#define OWN_DIR "/dev/.softgpu"
#define FUSE_DIR OWN_DIR "/fuse"
/* Sends whoever connects a descriptor of the zero device that lies under /dev/kfd. */
#define DOORBELL_SOCKET OWN_DIR "/doorbell"

/* Put in an ioctl's descriptor field. Without it, the device hands out no stream. */
#define SHIM_WANTS_STREAM 0x7368696du

#endif
