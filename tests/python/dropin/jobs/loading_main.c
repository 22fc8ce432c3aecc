/* Loads caulk first, and only then the job and LibTorch with it. */
#include <dlfcn.h>
#include <stdio.h>

int main(int count, char** words) {
  void* job = dlopen(words[1], RTLD_NOW) ? dlopen(words[2], RTLD_NOW) : NULL;
  if (!job) return fputs(dlerror(), stderr), 1;
  return ((int (*)(const char*))dlsym(job, "run_job"))(words[1]);
}
