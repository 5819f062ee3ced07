/* Loads a library and calls into it under breakpoints, placed as the kernel places uprobes.
 *
 * Prints the load bias, then obeys lines of "COMMAND ADDRESS ARGUMENT", all numbers in hex:
 *   site  put a breakpoint at the address, in later forked calls
 *   run   call the address in this process
 *   call  call it in a forked process, printing "hit ADDRESS REGISTERS..." for each breakpoint
 *         and "returned SLOT RESULT ARGUMENTS...", where SLOT held the return address
 * The first argument of a call is ARGUMENT, or if that is -1 points at zeros, as the others do.
 * Each run and call ends with "done". */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

typedef unsigned long word;
enum { INT3 = 0xcc, TRAP_FLAG = 0x100, MAX_SITES = 8192 };

static struct site {
    unsigned char *at, original;
} sites[MAX_SITES], *stepping;
static size_t site_count;
static word bias, zeros[6][1024];

struct call {
    word function, arguments[6], return_slot, result;
};
void invoke(struct call *);
__asm__(".intel_syntax noprefix\n.text\n"
        "invoke: push rbx; mov rbx, rdi\n"
        ".rept 16\npush 0\n.endr\n"
        "lea rax, [rsp - 8]; mov [rbx + 56], rax\n"
        "mov rdi, [rbx + 8]; mov rsi, [rbx + 16]; mov rdx, [rbx + 24]\n"
        "mov rcx, [rbx + 32]; mov r8, [rbx + 40]; mov r9, [rbx + 48]\n"
        "call [rbx]; mov [rbx + 64], rax\n"
        "add rsp, 128; pop rbx; ret\n"
        ".att_syntax\n");

static void on_trap(int signal, siginfo_t *info, void *context) {
    static const int order[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                REG_R12, REG_R13, REG_R14, REG_R15};
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    (void)info;
    if (stepping) {
        *stepping->at = INT3;
        stepping = NULL;
        registers[REG_EFL] &= ~TRAP_FLAG;
        return;
    }
    word address = --registers[REG_RIP];
    for (stepping = sites; (word)stepping->at != address; stepping++)
        if (!stepping->at) _exit(signal);
    *stepping->at = stepping->original;
    registers[REG_EFL] |= TRAP_FLAG;
    printf("hit %lx", address - bias);
    for (int n = 0; n < 16; n++) printf(" %llx", registers[order[n]]);
    puts("");
}

static void call_under_breakpoints(struct call *call) {
    /* Many real functions complain of made-up arguments or fault, which ends only this fork. */
    close(STDERR_FILENO);
    signal(SIGSEGV, _exit);
    signal(SIGABRT, _exit);
    alarm(20);
    sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = on_trap, .sa_flags = SA_SIGINFO}, NULL);
    for (size_t n = 0; n < site_count; n++) *sites[n].at = INT3;
    invoke(call);
    printf("returned %lx %lx", call->return_slot, call->result);
    for (int n = 0; n < 6; n++) printf(" %lx", call->arguments[n]);
    puts("");
    _exit(0);
}

int main(int argc, char **argv) {
    struct link_map *library = argc == 2 ? dlopen(argv[1], RTLD_NOW) : NULL;
    if (!library) return fprintf(stderr, "%s\n", dlerror()), 1;
    setlinebuf(stdout);
    printf("%lx\n", bias = library->l_addr);

    char command[8];
    word address, first;
    while (scanf("%7s %lx %lx", command, &address, &first) == 3) {
        struct call call = {.function = bias + address};
        for (int n = 0; n < 6; n++) call.arguments[n] = (word)&zeros[n][2 * n];
        if (first != -1ul) call.arguments[0] = first;
        if (!strcmp(command, "site")) {
            unsigned char *at = (unsigned char *)call.function;
            void *page = (void *)(call.function & -4096ul);
            if (site_count + 1 == MAX_SITES) return 1;
            if (mprotect(page, 4096, PROT_READ | PROT_WRITE | PROT_EXEC)) return 1;
            sites[site_count++] = (struct site){at, *at};
            continue;
        }
        if (!strcmp(command, "run"))
            invoke(&call);
        else if (fork() == 0)
            call_under_breakpoints(&call);
        else
            wait(NULL);
        puts("done");
    }
    _exit(0);
}
