NVCC = $(CUDA_HOME)/bin/nvcc

$(TARGET): module.o scale.o twice.o
	$(NVCC) -shared $^ -o $@

%.o: csrc/%.cu
	$(NVCC) -dc -Xcompiler -fPIC -MMD $< -o $@

%.o: csrc/%.c
	$(CC) -O2 -fPIC -I$(PYTHON_INCLUDE) -MMD -c $<

-include *.d
