#error "the BANG compiler's stddef.h has shadowed the host compiler's"
