/* The program that --doctor runs on every rank. Rank 0 prints what the ranks find. */
#ifndef HALAY_LAUNCH_DOCTOR_DOCTOR_H
#define HALAY_LAUNCH_DOCTOR_DOCTOR_H

#define AS_DOCTOR "--as-doctor"

int doctor_main(void);

#endif
